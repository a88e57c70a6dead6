"""Times each effort, the peers and an earlier release on real lists of 16 candidates.

python benchmarks/speed.py DEV [--lists 5] [--baseline SRC] [--systems NAME...] [--workloads NAME...]

The systems run one after another, each in its own process. SRC is the src directory of an earlier release.
Unlike a peer, sightrank reads, renders and decodes inside the timed call.
"""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from harness import create_parser, run_process
from trials import DATASETS_BY_WORKLOAD, select_trials

EFFORT_NAMES = ("low", "medium", "high")
# These are keys in peers.py, which only their workers import, because it loads torch.
PEER_NAMES = ("mMiniLM", "SigLIP2", "CrossEncoder", "The paper's recipe")
WORKER_PATH = Path(__file__).with_name("speed_worker.py")


def report_system(system_name: str, trials_path: Path, source_directory: Path | None = None) -> None:
    """Run one system's worker process, and print its peak memory and median times."""
    result = run_process([sys.executable, WORKER_PATH, trials_path, system_name], source_directory)
    durations_by_case = defaultdict(list)
    for workload, case, seconds in map(json.loads, result.output.splitlines()):
        durations_by_case[workload, case].append(seconds)

    print(f"{system_name}: peak memory {result.peak_memory_gb:.2f} GB")
    for (workload, case), durations in durations_by_case.items():
        duration_list = ", ".join(f"{seconds:.2f}" for seconds in durations)
        print(f"  {workload}, {case}: {median(durations):.2f} s ({duration_list})", flush=True)


def main() -> None:
    system_names = (*EFFORT_NAMES, *PEER_NAMES)
    parser = create_parser(__doc__)
    parser.add_argument("split_directory", type=Path, metavar="DEV")
    parser.add_argument("--lists", dest="list_count", type=int, default=5, help="for each workload")
    parser.add_argument("--baseline", type=Path, metavar="SRC")
    parser.add_argument("--systems", nargs="*", choices=system_names, default=system_names, metavar="NAME")
    parser.add_argument("--workloads", nargs="+", choices=DATASETS_BY_WORKLOAD, default=DATASETS_BY_WORKLOAD)
    arguments = parser.parse_args()

    # The last trial of each workload only warms up.
    trials_by_workload = {
        workload: select_trials(arguments.split_directory, workload, arguments.list_count + 1)
        for workload in arguments.workloads
    }
    with tempfile.TemporaryDirectory() as directory:
        trials_path = Path(directory, "trials.json")
        trials_path.write_text(json.dumps(trials_by_workload))
        for system_name in arguments.systems:
            report_system(system_name, trials_path)
        if arguments.baseline:
            report_system("baseline", trials_path, arguments.baseline)


if __name__ == "__main__":
    main()
