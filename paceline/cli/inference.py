"""Defines the commands that use a model: `generate` and `serve`."""

import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from paceline.cli.common import MaxBatch, Rendezvous, become_service, check_address, loadable

_MODEL_HELP = "A Hugging Face name, a folder, a run folder or a checkpoint."
Gpus = Annotated[int, typer.Option(min=1, help="As in the config's rollout section.")]


def _model_flags(
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the code that comes with the model.")
    ] = False,
    engine: Annotated[Literal["auto", "transformers", "vllm", "megatron"], typer.Option()] = "auto",
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], typer.Option()] = "auto",
    max_length: Annotated[
        int | None, typer.Option(min=2, help="Of the context. Default: the model's, up to 32,768.")
    ] = None,
    max_batch: MaxBatch = None,
    chat_template: Annotated[
        Path | None, typer.Option(help="A Jinja file, in place of the model's.")
    ] = None,
    chat_template_kwargs: Annotated[
        str | None, typer.Option(metavar="JSON", help='Such as {"enable_thinking": false}.')
    ] = None,
    max_image_tokens: Annotated[
        int, typer.Option(min=1, help="Larger images are scaled down.")
    ] = 1280,
    tensor_parallel: Gpus = 1,
    pipeline_parallel: Gpus = 1,
    expert_parallel: Gpus = 1,
    nodes: Gpus = 1,
    rendezvous: Rendezvous = None,
) -> None:
    """Declares the flags that both commands take. Typer has no groups of options."""


_MODEL_FLAGS = inspect.signature(_model_flags).parameters


def _with_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Puts the shared flags in place of `**_`, in the signature that Typer reads."""
    *own, _ = inspect.signature(command).parameters.values()
    vars(command)["__signature__"] = inspect.Signature([*own, *_MODEL_FLAGS.values()])
    return command


@_with_model_flags
def generate(
    context: typer.Context,
    model: Annotated[str, typer.Option(help=_MODEL_HELP)],
    prompt: Annotated[str | None, typer.Option(help="Its completion is streamed as text.")] = None,
    input: Annotated[str | None, typer.Option(help="Prompts, in any format of data.train.")] = None,
    image: Annotated[list[str] | None, typer.Option(help="For --prompt. May be repeated.")] = None,
    output: Annotated[Path | None, typer.Option(help="A new file for the JSON lines.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Apply no chat template to text.")] = False,
    samples: Annotated[int, typer.Option(min=1, help="Completions for each prompt.")] = 1,
    max_tokens: Annotated[int | None, typer.Option(help="Default: all the room left.")] = None,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 1.0,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="May be repeated.")] = None,
    **_: Any,
) -> None:
    """Complete one prompt, or a file of them."""
    if (prompt is None) == (input is None):
        raise typer.BadParameter("give either --prompt or --input")
    if image and input:
        raise typer.BadParameter("--image goes with --prompt: a file names them in a column")
    options = _model_options(context)
    if raw and prompt is not None and "chat_template_kwargs" in options:
        raise typer.BadParameter("--chat-template-kwargs cannot apply with --raw")
    import uvloop

    from paceline import images
    from paceline.config.schema import DataConfig
    from paceline.data import Rows, read_rows
    from paceline.data.pictures import refuse_images
    from paceline.errors import PacelineError

    for source in image or ():
        images.check(source)  # Before the model loads.
    row = {"prompt": prompt or ""} | ({"images": image} if image else {})
    rows = read_rows(input, DataConfig(train=input)) if input else Rows("", [row])

    from paceline.cli import completions
    from rollout_svc.inference import AsyncModel, Sampling

    sampling = Sampling(max_tokens, temperature, top_p, top_k, seed, stop or ())
    with completions.open_output(output) as out, tempfile.TemporaryDirectory() as scratch:
        loaded = AsyncModel(loadable(model, Path(scratch)), **options)
        if image and not loaded.generator.spec.vision:
            raise PacelineError(f"{model} takes no images")
        if not loaded.generator.spec.vision:
            refuse_images(rows.name, rows)
        if prompt is not None and not output and samples == 1:
            uvloop.run(completions.stream_text(loaded, rows[0], sampling, raw))
            return
        failed = uvloop.run(completions.write_rows(loaded, rows, sampling, raw, samples, out))
    if failed:
        raise PacelineError(f"{failed} completions could not be made: see `error` in their lines")


@_with_model_flags
def serve(
    context: typer.Context,
    model: Annotated[str | None, typer.Option(help=_MODEL_HELP)] = None,
    trainer: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Follow this live run instead.")
    ] = None,
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    name: Annotated[str | None, typer.Option(help="What clients call the model.")] = None,
    max_queue: Annotated[
        int, typer.Option(min=1, help="Most completions under way. More get a 429.")
    ] = 1024,
    allow_image_dir: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="Requests may name files in this folder."),
    ] = None,
    allow_image_host: Annotated[
        list[str] | None, typer.Option(help="Requests may name URLs on it. May be repeated.")
    ] = None,
    **_: Any,
) -> None:
    """Serve an OpenAI-compatible API. PACELINE_API_KEY, if set, is the key that clients need."""
    from paceline.net.auth import api_key

    if (model is None) == (trainer is None):
        raise typer.BadParameter("give either --model or --trainer")
    options = _model_options(context)
    if trainer is not None:
        check_address(trainer)
        if decided := sorted(options.keys() - {"max_batch", "rendezvous"}):
            raise typer.BadParameter(f"the run decides --{decided[0].replace('_', '-')}")
    key = api_key(host)
    become_service()
    import uvloop

    from rollout_svc import serve
    from rollout_svc.openai.sources import Allowed

    allowed = Allowed(allow_image_dir, allow_image_host or ())
    with tempfile.TemporaryDirectory() as scratch:
        if model is None:
            source = serve.live_run(trainer or "", name, **options)
        else:
            source = serve.own_model(loadable(model, Path(scratch)), name or model, **options)
        serving = serve.serve(source, host, port, key, max_queue, allowed)
        uvloop.new_event_loop().run_until_complete(serving)


def _model_options(context: typer.Context) -> dict[str, Any]:
    """Returns the shared flags that differ from their defaults."""
    given = context.params
    if given["rendezvous"]:
        check_address(given["rendezvous"])
    options = {name: given[name] for name, f in _MODEL_FLAGS.items() if given[name] != f.default}
    if text := options.get("chat_template_kwargs"):
        from paceline.config.load import read_settings

        key = "model.chat_template_kwargs"
        options["chat_template_kwargs"] = read_settings(None, [f"{key}={text}"])[key]
    return options
