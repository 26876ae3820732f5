"""A Triton model that lets Triton's own priority levels work on one of ours.

Priority orders only what waits in Triton's dynamic batcher. A continuous-batching model, and each of ours,
takes every request at once, so nothing waits there. This one blocks while `slots` windows are open. It is
the fairest form: one instance, so the windows still share a batch, and no hop through another model.
"""

import importlib
import json
import threading


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        name, slots = (parameters[key]["string_value"] for key in ("model", "slots"))
        self._model = importlib.import_module(f"triton_models.{name}.model").TritonPythonModel()
        self._model.initialize(args)
        self._spare_slots = threading.Semaphore(int(slots) - 1)

    def execute(self, requests):
        """Waits after starting, not before: the next request is then chosen as late as can be."""
        for request in requests:
            self._model.execute([_Counted(request, self._spare_slots.release)])
            self._spare_slots.acquire()

    def finalize(self):
        self._model.finalize()


class _Counted:
    """A request, and its own sender, which tells when the one response has gone."""

    def __init__(self, request, on_answer):
        self.inputs = request.inputs
        self._sender = request.get_response_sender()
        self.is_cancelled = self._sender.is_cancelled
        self._on_answer = on_answer

    def get_response_sender(self):
        return self

    def send(self, response, flags):
        self._on_answer()
        self._sender.send(response, flags=flags)
