"""What is refused before any process is started or any model downloaded. Torch is imported as late as can be."""

from importlib.util import find_spec

from swiftrl.config.cross_checks import require_training_data
from swiftrl.config.job import Job
from swiftrl.config.settings import Settings
from swiftrl.distributed.launch.environment import job_size, with_slurm_nodes
from swiftrl.distributed.strategies.zero_config import users_config
from swiftrl.environments.addresses import check_addresses
from swiftrl.messages import UserError
from swiftrl.rewards.calling.resolve import check_rewards
from swiftrl.rollout.vllm.checks import check_vllm, setting_problems


def uses_vllm(settings: Settings) -> bool:
    # Without rewards nothing is sampled.
    return settings.rollout.engine == "vllm" and settings.has_rollouts


def check_anywhere(settings: Settings) -> None:
    """Refuse a training job that no machine could run."""
    require_training_data(settings)
    check_rewards(settings.rewards)
    check_addresses(settings.environment)
    users_config(settings.launch)
    if uses_vllm(settings) and (problems := list(setting_problems(settings))):
        raise UserError("\n".join(problems))


def missing_requirements(settings: Settings) -> list[str]:
    """What this machine lacks for the job: hardware, an engine, a tracker."""
    from swiftrl.distributed.launch.launcher import check_hardware
    from swiftrl.runs.monitoring.trackers import check_trackers

    missing = []
    for check in (check_hardware, check_trackers, _check_bitsandbytes, *[check_vllm] * uses_vllm(settings)):
        try:
            check(settings)
        except UserError as error:
            missing.append(str(error))
    return missing


def _check_bitsandbytes(settings: Settings) -> None:
    if settings.model.quantize and find_spec("bitsandbytes") is None:
        raise UserError(
            "model.quantize=nf4 needs bitsandbytes, which is not installed. Run "
            "`pip install -c constraints.txt -e '.[bitsandbytes]'` in swiftrl's checkout, or set model.quantize=null."
        )


def check_machine(settings: Settings) -> None:
    if missing := missing_requirements(settings):
        raise UserError(missing[0])


def check_training(job: Job) -> None:
    check_anywhere(job.settings)
    if not _has_peers(job.settings):
        _check_data(job.settings, train=True, job=job)
    check_machine(job.settings)


def check_dry_run(settings: Settings) -> None:
    check_anywhere(settings)
    _check_data(settings, train=True)


def check_evaluation(settings: Settings) -> None:
    if not settings.data.eval:
        raise UserError("data.eval is not set, so there is nothing to score. Add data.eval=FILE, or a hub set.")
    check_rewards(settings.rewards)
    check_addresses(settings.environment)
    if not _has_peers(settings):
        _check_data(settings, train=False)
    # `requires` is what training needs, and an evaluation writes to no tracker.
    untracked = settings.log.model_copy(update={"to": []})
    check_machine(settings.model_copy(update={"requires": None, "log": untracked}))


def _has_peers(settings: Settings) -> bool:
    """Other ranks or nodes would wait for a process that left before it had joined them."""
    return job_size(settings.launch) > 1 or with_slurm_nodes(settings.launch).nodes > 1


def _check_data(settings: Settings, train: bool, job: Job | None = None) -> None:
    from swiftrl.api.check.data_mistakes import refuse_data_mistakes

    refuse_data_mistakes(settings, train, job)
