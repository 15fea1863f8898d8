"""`paceline status`."""

from typing import Annotated

import typer

from paceline.cli.common import check_address

app = typer.Typer()

_TIMEOUT_SECONDS = 3


@app.command()
def status(
    health: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Exit with 0 if this service is SERVING.")
    ],
) -> None:
    """Show a run and its fleet."""
    _probe(health)


def _probe(address: str) -> None:
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    from paceline.channels import connect_blocking
    from paceline.errors import PacelineError

    check_address(address)
    stub = health_pb2_grpc.HealthStub(connect_blocking(address))
    try:
        answer = stub.Check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_SECONDS)
    except grpc.RpcError as error:
        raise PacelineError(f"no answer from {address}: {error.details()}") from None
    print(answer.ServingStatus.Name(answer.status))
    raise typer.Exit(answer.status != answer.SERVING)
