"""Writes sbatch scripts from the templates beside this file."""

import math
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from paceline.config import Config
from paceline.config.slurm import SlurmConfig
from paceline.errors import PacelineError
from paceline.launch.slurm.layout import Layout, Place
from paceline.launch.slurm.token import token_file
from paceline.net.address import is_loopback, is_wildcard, split_address
from paceline.run_folder import RunFolder


def training(path: Path, overrides: Sequence[str], config: Config) -> str:
    """A trainer and its replicas."""
    layout, slurm = Layout(config.slurm.gpus_per_node), config.slurm
    trainer, replicas = layout.add_trainer(config), layout.add_replicas(config)
    host, port = split_address(config.trainer.listen)
    return _render(
        "train",
        slurm,
        layout,
        name=config.run.dir.name,
        options=_fleet_options(slurm),
        folders=[path.absolute().parent, config.run.dir],
        config=config,
        folder=RunFolder(config.run.dir),
        arguments=[path.absolute(), *overrides],
        trainer=trainer,
        replicas=replicas,
        # Other nodes could not reach loopback.
        listen="0.0.0.0" if is_loopback(host) else config.trainer.listen.rpartition(":")[0],
        port=port,
        host=config.trainer.advertise or (not is_loopback(host) and not is_wildcard(host) and host),
    )


def joining(path: Path, config: Config) -> str:
    """More replicas for a run that another job trains."""
    layout = Layout(config.slurm.gpus_per_node)
    return _render(
        "join",
        config.slurm,
        layout,
        name=f"{config.run.dir.name}-replicas",
        options=_fleet_options(config.slurm),
        folders=[path.absolute().parent, config.run.dir],
        config=config,
        folder=RunFolder(config.run.dir),
        replicas=layout.add_replicas(config),
    )


def inference(
    slurm: SlurmConfig, command: Sequence[str], ranks: int, nodes: int, **values: Any
) -> str:
    """`paceline generate` or `paceline serve`."""
    layout = Layout(slurm.gpus_per_node)
    return _render(
        "inference",
        slurm,
        layout,
        name=command[0],
        options=["--no-requeue"] if command[0] == "generate" else [],  # Its output would be there.
        folders=[],
        command=command,
        place=layout.add("the model", ranks, nodes),
        **values,
    )


def _fleet_options(slurm: SlurmConfig) -> list[str]:
    requeue = "--requeue" if slurm.max_requeues else "--no-requeue"
    # Without --no-kill, one failed node would end the job.
    return [f"--signal=TERM@{slurm.grace}", requeue, "--open-mode=append", "--no-kill"]


def _render(
    template: str,
    slurm: SlurmConfig,
    layout: Layout,
    *,
    name: str,
    options: list[str],
    folders: list[Path],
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
    paceline, srun = _launch(slurm, [Path.cwd(), *folders])
    return environment.get_template(f"{template}.sh.j2").render(
        options=[*_resources(slurm, layout, name), *options, *slurm.options],
        slurm=slurm,
        paceline=paceline,
        srun=srun,
        cwd=Path.cwd(),
        token_file=token_file(),
        **values,
    )


def _resources(slurm: SlurmConfig, layout: Layout, name: str) -> list[str]:
    values = {
        "job-name": "paceline-" + re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:100],
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.hours and math.ceil(slurm.hours * 60),
        "nodes": layout.nodes,
        "gpus-per-node": layout.gpus_per_node,
        "mincpus": slurm.cpus_per_node,
        "mem": slurm.memory_gib and f"{slurm.memory_gib}G",
        "export": "ALL",
    }
    options = [f"--{option}={value}" for option, value in values.items() if value]
    if not slurm.cpus_per_node:
        options += ["--exclusive"] if slurm.memory_gib else ["--exclusive", "--mem=0"]
    return options


def _launch(slurm: SlurmConfig, folders: list[Path]) -> tuple[list[str], list[str]]:
    """The words that run Paceline on a node, and what srun needs for that."""
    if not slurm.container:
        return [sys.executable, "-P", "-u", "-m", "paceline"], []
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


def _word(value: object) -> str:
    """One word for bash, on one line: sbatch refuses a script with some line endings in it."""
    text = str(value)
    if text.isprintable() and not re.search("[\u2018-\u201f]", text):  # shellcheck suspects those.
        return shlex.quote(text)
    plain = re.compile(r"[\w ./=,:-]", re.ASCII).match
    return (
        "$'" + "".join(chr(b) if plain(chr(b)) else f"\\x{b:02x}" for b in os.fsencode(text)) + "'"
    )


def _words(values: Iterable[object]) -> str:
    return " ".join(map(_word, values))


def _directive(option: str) -> str:
    """sbatch splits its lines by rules of its own, which are not a shell's."""
    if not re.search(r"""[\\'"# ]""", option):
        return option
    return '"' + re.sub(r'([\\"])', r"\\\1", option) + '"'


def _place(place: Place) -> str:
    return f"{place.nodes.start} {len(place.nodes)} {place.gpus.start} {len(place.gpus)}"
