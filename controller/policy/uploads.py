"""The policy's `uploads:` section: bounds on all uploads together."""

from pydantic import Field

from controller.policy.values import ByteSize, Count, Section


class UploadsPolicy(Section):
    max_open: Count = Field(4096, ge=2, description="The most uploads in progress. Another gets a 429.")
    min_rate: ByteSize = Field(
        2**10, description="An upload that falls `api.upload_stall` behind this much a second gets a 408."
    )
    max_memory: ByteSize = Field(
        256 * 2**20, description="Memory for files not yet decoded. Past it they go to disk."
    )
    max_spool: ByteSize = Field(
        16 * 2**30, description="Disk for files not yet decoded. Past it an upload gets a 429."
    )
    max_decoded: ByteSize = Field(
        2 * 2**30,
        description="Memory for decoded audio, half for clips and half for long recordings. "
        "Past it they wait to be decoded.",
    )
