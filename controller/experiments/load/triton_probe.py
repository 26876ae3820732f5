"""Prints a Triton model's layout as JSON, as the daemon's own adapter finds it.

A process of its own, because that adapter's gRPC client needs an interpreter that gevent has not patched.
"""

import asyncio
import json
import sys
from dataclasses import asdict

from controller.backends.backend import BackendError, UnsuitableModelError
from controller.backends.triton import TritonBackend


async def _probe(address: str, model: str) -> dict[str, object]:
    backend = TritonBackend(address, model)
    try:
        await backend.probe()
    except (BackendError, UnsuitableModelError) as error:
        return {"error": str(error)}
    finally:
        await backend.close()
    assert backend.layout is not None
    return {"layout": asdict(backend.layout), "max_tokens": backend.capabilities.max_tokens}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(_probe(*sys.argv[1:]))))
