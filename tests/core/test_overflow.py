from controller.core.overflow import Overflow, chain, route
from controller.core.request import Request, Window
from controller.core.scheduler import Scheduler
from controller.core.settings import Settings

RULES = {"a": Overflow("b"), "b": Overflow("c")}


def test_a_request_goes_down_the_chain_past_models_that_are_down_or_behind():
    schedulers = {name: Scheduler(Settings()) for name in chain("a", RULES)}
    assert route(Request(0.0, 10.0), "a", RULES, schedulers, 0.0) == "a"
    schedulers["a"].replicas[0].up = False
    assert route(Request(0.0, 10.0), "a", RULES, schedulers, 0.0) == "b"
    for _ in range(1000):
        schedulers["b"].admission.admit(request := Request(0.0, 10.0), 0.0)
        schedulers["b"].offer(Window(request, 10.0), 0.0)
    assert route(Request(0.0, 10.0), "a", RULES, schedulers, 0.0) == "c"
