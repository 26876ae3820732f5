"""Every benchmark, in the order of the results page.

A benchmark is a module with two functions: `add_options(parser)`, and `measure(options)`, which returns a
`Measurement`. Listing them imports none, since some need PyTorch.
"""

from typing import Literal, NamedTuple


class Benchmark(NamedTuple):
    name: str
    module: str  # under `benchmarks`
    title: str
    # simulated: virtual time. modelled: real Triton and daemon, with timers in place of Whisper.
    engine: Literal["simulated", "modelled", "real", "random weights", "none"]
    minutes: float  # roughly, with its default options on two idle cores
    smoke: str  # the least options that still run all of its code

    @property
    def subject(self) -> str:
        return self.module.partition(".")[0]


_TINY = "--whisper openai/whisper-tiny"

# fmt: off
BENCHMARKS = {each.name: each for each in (
    Benchmark("burst", "scheduling.burst", "The paper's burst", "simulated", 0.5, "--seeds 1"),
    Benchmark("scenarios", "scheduling.scenarios", "Changing loads", "simulated", 2.5,
              "--seeds 1 --scenarios starvation"),
    Benchmark("suite", "scheduling.suite", "Generated cases", "simulated", 6, "--cases 1"),
    Benchmark("night", "scheduling.night", "Commands beside recordings", "simulated", 1,
              "--seeds 1 --engines wide --calls 2"),
    Benchmark("overtaking", "scheduling.overtaking", "A short clip behind long ones", "real", 1, "--clips 1"),
    Benchmark("prediction", "scheduling.prediction", "Predictions from observe mode", "simulated", 1.5,
              "--engines slots8 --loads overload"),
    Benchmark("planning", "scheduling.planning", "Planning", "simulated", 1, "--requests 100 --runs 1"),
    Benchmark("autoscaling", "scheduling.autoscaling", "A day of autoscaling", "simulated", 25,
              "--hours 0.02 --peak 1 --within 2"),
    Benchmark("goodput", "rivals.goodput", "Goodput", "simulated", 4, "--seeds 1 --scenarios files --step 4"),
    Benchmark("rivals", "rivals.live", "A drifting load", "modelled", 8, "--seconds 3 --stagger 0"),
    Benchmark("rivals_simulated", "rivals.simulated", "More seeds, and long recordings", "simulated", 1.5,
              "--seeds 1 --scenarios files"),
    Benchmark("failover", "overload.failover", "A replica fails", "modelled", 1, "--rounds 1"),
    Benchmark("unequal_replicas", "overload.unequal_replicas", "Unequal replicas", "modelled", 1.5,
              "--seconds 2"),
    Benchmark("long_overload", "overload.long_overload", "Three times capacity", "modelled", 2.5,
              "--seconds 10"),
    Benchmark("tenants", "overload.tenants", "One tenant floods", "modelled", 1, "--seconds 1"),
    Benchmark("shared_triton", "overload.shared_triton", "Two daemons on one Triton", "modelled", 1.5,
              "--seconds 4"),
    Benchmark("models_real", "models.real", "Base overflows to tiny", "real", 3, "--bursts 1 --seconds 2"),
    Benchmark("models_killed", "models.killed", "A model is killed", "modelled", 1, "--seconds 1"),
    Benchmark("models_faults", "models.faults", "Random faults", "simulated", 8, "--requests 500"),
    Benchmark("overflow", "models.overflow", "Overflow", "simulated", 1.5, "--seeds 1"),
    Benchmark("lost_words", "transcripts.lost_words", "Lost speech", "real", 25, f"--count 1 {_TINY}"),
    Benchmark("invented_words", "transcripts.invented_words", "Invented words", "real", 4,
              f"--count 1 {_TINY}"),
    Benchmark("check_cost", "transcripts.check_cost", "The cost of the checks", "real", 4,
              f"--count 1 {_TINY}"),
    Benchmark("word_errors", "transcripts.word_errors", "Long recordings", "real", 1, "--count 1"),
    Benchmark("short_throughput", "short_windows.throughput", "Throughput", "real", 2, f"--count 1 {_TINY}"),
    Benchmark("short_turbo", "short_windows.throughput_turbo", "Turbo's throughput", "real", 3,
              f"--count 1 {_TINY}"),
    Benchmark("short_accuracy", "short_windows.accuracy", "Accuracy", "real", 45, "--sizes tiny --count 1"),
    Benchmark("short_goodput", "short_windows.goodput", "Commands and dictation", "real", 7,
              f"--step 1 {_TINY}"),
    Benchmark("short_start", "short_windows.start", "Starting", "real", 1, _TINY),
    Benchmark("live_latency", "live.latency", "Streams beside long recordings", "modelled", 3,
              "--streams 5 --files 1 --seconds 4"),
    Benchmark("live_accuracy", "live.accuracy", "Streaming against uploading", "real", 1, "--count 1"),
    Benchmark("night_live", "live.night", "Commands beside recordings, live", "modelled", 4, "--calls 1"),
    Benchmark("job_kills", "jobs.kills", "Killed at random", "none", 3, "--recordings 4 --kills 1"),
    Benchmark("job_fill", "jobs.fill", "Commands beside jobs", "modelled", 6, "--hours 0.5"),
    Benchmark("job_store", "jobs.store", "A large store", "modelled", 4,
              "--jobs 2000 --rounds 1 --seconds 2"),
    Benchmark("latency", "overhead.latency", "Added latency", "none", 0.5, "--rounds 5"),
    Benchmark("request_cost", "overhead.request_cost", "CPU time and rate", "none", 1.5, "--seconds 0.3"),
    Benchmark("fuzz", "fuzz.parsers", "Malformed input", "none", 50, "--seconds 1"),
    Benchmark("vllm_short", "gpu.vllm_short_windows", "Short windows on vLLM", "real", 4, "--rounds 1"),
    Benchmark("gpu_steps", "gpu.steps", "Whisper's passes on a GPU", "random weights", 3,
              "--shape toy --batches 1 --repeats 1"),
)}
# fmt: on
