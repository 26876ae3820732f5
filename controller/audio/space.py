"""The memory and disk that one recording may take."""


class Space:
    """This one has no bounds. The daemon gives each upload one that has, and uses it only on its loop."""

    owner = ""  # recordings of one owner share their turns at the decode threads

    def keep(self, encoded_bytes: int) -> bool:
        """Whether that much of the file may be in memory, in place of what was."""
        return True

    def spool(self, encoded_bytes: int) -> None:
        """Raise if that much of the file may not be on disk."""

    def try_to_decode(self, decoded_bytes: int, *, long: bool) -> bool:
        """Take memory for decoding if there is some now, in place of what was taken."""
        return True

    async def wait_to_decode(self, decoded_bytes: int, audio_s: float, *, long: bool) -> None:
        """Return with that memory taken, or raise."""

    def stop_waiting(self, ending: Exception) -> None:
        """Make that wait raise `ending`, whether it has begun or not."""

    def decoded(self, decoded_bytes: int) -> None:
        """Say what a clip came to."""

    def drop_file(self) -> None:
        """Give back what the encoded file took."""

    def close(self) -> None:
        """Give all of it back."""
