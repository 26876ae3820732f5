"""The daemon's state, as JSON and as a page."""

from controller.api.status.routes import StatusRoutes

__all__ = ["StatusRoutes"]
