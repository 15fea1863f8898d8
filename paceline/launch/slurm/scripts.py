"""Writes sbatch scripts from the templates beside this file, and submits them."""

import math
import os
import re
import secrets
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from paceline.checks.preflight import ROWS_AT_LAUNCH, check_inputs, check_run_folder
from paceline.config import Config, load_config
from paceline.config.slurm import SlurmConfig
from paceline.errors import PacelineError
from paceline.launch.placement import Process, allocate, most_ranks_on_a_node, place
from paceline.launch.resources import shares_gpu
from paceline.models.length import with_default_length
from paceline.net.address import is_loopback, is_wildcard, split_address
from paceline.net.auth import Credentials, is_insecure
from paceline.processes import PACELINE
from paceline.run_folder import RunFolder, check_prefix

_SBATCH_SECONDS = 120
_CHECK_HOURS = 0.5


def training(path: Path, overrides: Sequence[str]) -> str:
    """Returns the script for a trainer and its replicas."""
    config = load_config(path, overrides)
    check_run_folder(config)
    if not config.slurm.container:  # What the reward imports may be in the image alone.
        check_inputs(with_default_length(config), ROWS_AT_LAUNCH)
    values = _of_the_trainer(path, overrides, config)
    return _render_run("train", path, config, name=config.run.dir.name, **values)


def checking(path: Path, overrides: Sequence[str]) -> str:
    """Returns the script for `paceline check --live`, on the nodes that the run would get."""
    config = load_config(path, overrides)
    slurm = config.slurm.model_copy(update={"hours": min(config.slurm.hours or 1, _CHECK_HOURS)})
    rollout = config.rollout.model_copy(update={"max_restarts": 1})
    config = config.model_copy(update={"slurm": slurm, "rollout": rollout})
    processes, parent = place(config, slurm.gpus_per_node), config.run.dir.parent
    if slurm.container:
        parent.mkdir(parents=True, exist_ok=True)  # It is mounted.
    return _render(
        "check",
        slurm,
        processes,
        ["--no-requeue"],
        [path.absolute().parent, parent],
        f"{config.run.dir.name}-check",
        config=config,
        scratch=check_prefix(config.run.dir),
        **_of_the_trainer(path, overrides, config),
    )


def _of_the_trainer(path: Path, overrides: Sequence[str], config: Config) -> dict[str, Any]:
    host, port = split_address(config.trainer.listen)
    is_unknown = is_loopback(host) or is_wildcard(host)
    return {
        "arguments": [path.absolute(), *overrides],
        # Other nodes could not reach loopback.
        "listen": "0.0.0.0" if is_loopback(host) else config.trainer.listen.rpartition(":")[0],
        "port": port,
        "host": config.trainer.advertise or (None if is_unknown else host),
    }


def joining(path: Path, overrides: Sequence[str]) -> str:
    """Returns the script that adds replicas to a run that another job trains."""
    config = load_config(path, overrides)
    folder = RunFolder(config.run.dir)
    if not folder.address.exists() or folder.model_is_newest():
        raise PacelineError(f"{folder.root} holds no live run to join")
    ours = config.rollout
    theirs = load_config(folder.config).rollout if folder.config.exists() else ours
    if (ours.ranks, ours.nodes) != (theirs.ranks, theirs.nodes):
        raise PacelineError(
            f"the run's replicas have {theirs.ranks} ranks on {theirs.nodes} nodes, not "
            f"{ours.ranks} on {ours.nodes}: give the same rollout settings, or {folder.config}"
        )
    return _render_run("join", path, config, name=f"{config.run.dir.name}-replicas")


def inference(
    slurm: SlurmConfig, command: Sequence[str], ranks: int, nodes: int, **values: Any
) -> str:
    """Returns the script for `paceline generate` or `paceline serve`."""
    model = allocate("model", ranks, nodes, slurm.gpus_per_node, used=[])
    # A requeued `generate` would find its output there already.
    options = ["--no-requeue"] if command[0] == "generate" else []
    return _render("inference", slurm, [model], options, [], command[0], command=command, **values)


def submit(script: str) -> str:
    """Gives a script to sbatch, and returns the job's id as a line."""
    try:
        result = subprocess.run(
            ["sbatch", "--parsable"],
            input=script,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            timeout=_SBATCH_SECONDS,
        )
    except OSError as error:
        raise PacelineError(f"cannot run sbatch: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise PacelineError(f"sbatch did not answer in {_SBATCH_SECONDS} s: see squeue") from None
    if result.returncode:
        raise PacelineError("sbatch refused the job")  # It has said why.
    return result.stdout.strip().partition(";")[0] + "\n"


def _render_run(template: str, path: Path, config: Config, **values: Any) -> str:
    slurm = config.slurm
    processes = place(config, slurm.gpus_per_node, trains=template == "train")
    requeue = "--requeue" if slurm.max_requeues else "--no-requeue"
    # Without --no-kill, one failed node would end the job.
    options = [f"--signal=TERM@{slurm.grace}", requeue, "--open-mode=append", "--no-kill"]
    mounts = [path.absolute().parent, config.run.dir]
    values |= {"config": config, "folder": RunFolder(config.run.dir)}
    return _render(template, slurm, processes, options, mounts, **values)


def _render(
    template: str,
    slurm: SlurmConfig,
    processes: list[Process],
    options: list[str],
    mounts: list[Path],
    name: str,
    **values: Any,
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(word=_word, words=_words, place=_place, directive=_directive)
    paceline, srun = _launch(slurm, [Path.cwd(), *mounts])
    return environment.get_template(f"{template}.sh.j2").render(
        options=[*_resources(slurm, processes, name), *options, *slurm.options],
        processes=processes,
        ranks_a_node=most_ranks_on_a_node(processes),
        shares_gpu=shares_gpu,
        slurm=slurm,
        paceline=paceline,
        srun=srun,
        cwd=Path.cwd(),
        token_file=_token_file(),
        **values,
    )


def _resources(slurm: SlurmConfig, processes: list[Process], name: str) -> list[str]:
    values = {
        "job-name": "paceline-" + re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:100],
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.hours and math.ceil(slurm.hours * 60),
        "nodes": max(process.nodes.stop for process in processes),
        "gpus-per-node": max((gpu + 1 for p in processes for gpu in p.gpus), default=0),
        "mincpus": slurm.cpus_per_node,
        "mem": slurm.memory_gib and f"{slurm.memory_gib}G",
        "export": "ALL",
    }
    options = [f"--{option}={value}" for option, value in values.items() if value]
    if not slurm.cpus_per_node:
        options += ["--exclusive"] if slurm.memory_gib else ["--exclusive", "--mem=0"]
    return options


def _launch(slurm: SlurmConfig, folders: list[Path]) -> tuple[list[str], list[str]]:
    """Returns the words that run Paceline on a node, and what srun needs for that."""
    if not slurm.container:
        return list(PACELINE), []
    paths = list(dict.fromkeys([*map(str, folders), *slurm.mounts]))
    for path in paths:
        if re.search(r'[,:"\\\n]', path):
            raise PacelineError(f'a container cannot mount {path!r}: it has one of , : " \\')
    if slurm.container_runtime == "apptainer":
        gpus = ["--nv"] if slurm.gpus_per_node else []
        binds = [f"--bind={path}" for path in paths]
        return ["apptainer", "exec", *gpus, *binds, slurm.container, "paceline"], []
    return ["paceline"], [
        f"--container-image={slurm.container}",
        "--container-mounts=" + ",".join(f"{path}:{path}" for path in paths),
        f"--container-workdir={Path.cwd()}",
    ]


def _token_file() -> Path | None:
    """Returns where a job with no token in its environment finds one, or None if it needs none.

    For a user who has set up no credentials, it first writes a token there.
    """
    credentials = Credentials.from_environment()
    if given := os.environ.get("PACELINE_TOKEN_FILE"):
        return Path(given).absolute()
    path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "paceline", "token")
    if credentials.token:
        return path
    if credentials.tls or is_insecure():
        return None
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(secrets.token_urlsafe() + "\n")
    except OSError as error:
        if not path.is_file():
            raise PacelineError(f"cannot write a token to {path}: {error.strerror}") from None
    return path


def _word(value: object) -> str:
    """Quotes a value as one bash word on one line, as sbatch refuses some line endings."""
    text = str(value)
    if text.isprintable() and not re.search("[\u2018-\u201f]", text):  # shellcheck suspects those.
        return shlex.quote(text)
    plain = re.compile(r"[\w ./=,:-]", re.ASCII).match
    escaped = (chr(byte) if plain(chr(byte)) else f"\\x{byte:02x}" for byte in os.fsencode(text))
    return f"$'{''.join(escaped)}'"


def _words(values: Iterable[object]) -> str:
    return " ".join(map(_word, values))


def _directive(option: str) -> str:
    """Quotes an option by sbatch's own rules, which are not a shell's."""
    if not re.search(r"""[\\'"# ]""", option):
        return option
    return '"' + re.sub(r'([\\"])', r"\\\1", option) + '"'


def _place(process: Process) -> str:
    nodes, gpus = process.nodes, process.gpus
    return f"{nodes.start} {len(nodes)} {min(gpus, default=0)} {len(gpus)}"
