"""`swiftrl train`."""

import argparse

from swiftrl.api.preflight import check_anywhere, check_machine, check_training
from swiftrl.distributed.failure import reporting_failure
from swiftrl.runs.revised_recipes import compose_run

EXAMPLES = """examples:
  swiftrl train recipe=papo_smolvlm
  swiftrl train recipe=papo_smolvlm data.train=mine.jsonl data.eval=0.1 optim.lr=1e-4
  swiftrl train recipe=./mine.yaml --cfg job
  swiftrl train recipe=grpo_smolvlm --multirun seed=0,1,2

The same command again resumes. `swiftrl recipes` lists the recipes, and docs/settings.md every key."""


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="swiftrl train",
        usage="swiftrl train [recipe=NAME | recipe=./mine.yaml] [key=value ...] [--cfg job] [--multirun]",
        description="Train a model from a recipe and key=value settings.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("-c", "--cfg", choices=["job"], help="print every setting as a recipe, and do not train")
    parser.add_argument("-m", "--multirun", action="store_true", help="one run for each combination of key=a,b")
    options, settings = parser.parse_known_args(arguments)
    if options.multirun:
        from swiftrl.cli.multirun import plan_jobs, run_jobs

        jobs = plan_jobs(settings)
        if options.cfg:
            print("---\n".join(job.as_yaml() for _, job in jobs), end="")
            return 0
        for _, job in jobs:
            # Each job checks its own data, which an earlier one may write.
            check_anywhere(job.settings)
            check_machine(job.settings)
        return run_jobs([job_arguments for job_arguments, _ in jobs])
    job = compose_run(settings)
    if options.cfg:
        print(job.as_yaml(), end="")
        return 0
    check_training(job)

    from swiftrl.distributed.launch.launcher import spawn_if_needed

    if (code := spawn_if_needed(job.settings, ["train", *settings])) is not None:
        return code
    with reporting_failure():
        from swiftrl.api.train import run_training

        run_training(job)
    return 0
