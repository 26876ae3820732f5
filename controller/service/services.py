"""What every API shares."""

from controller.audio.reader import DecodePools
from controller.service.access import Authenticator
from controller.service.intake import Intake
from controller.service.live_policy import LivePolicy
from controller.service.models import Models
from controller.service.transcription import Transcriber


class Services:
    def __init__(self, policy: LivePolicy, models: Models) -> None:
        self.policy = policy
        self.models = models
        self.authenticator = Authenticator(policy)
        self.intake = Intake(policy, models)
        self.events = models.events
        self.live_sessions: set[object] = set()  # open realtime connections
        self.pools = DecodePools(policy.current.audio.decode_threads)
        self.transcriber = Transcriber(models, self.pools, policy, self.intake.quotas)

    def close(self) -> None:
        self.pools.close()
