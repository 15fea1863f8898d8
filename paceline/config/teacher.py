"""Defines the settings of on-policy distillation."""

from typing import Annotated, Any

from pydantic import model_validator

from paceline.config.base import Name, Positive, Section, checked
from paceline.net.address import BASE_URL, NO_BASE_URL


class TeacherConfig(Section):
    name: Name | None = None
    """A model with the same tokenizer, which each replica loads; or with `url`, the name under
    which it is served. See [distillation](distillation.md)."""
    url: Annotated[str, checked(BASE_URL.fullmatch, NO_BASE_URL)] | None = None
    """The base URL of a server that gives a prompt's logprobs, such as `http://host:8000/v1`."""
    revision: Name | None = None
    """A branch, tag or commit of a teacher on the Hub. Default: its main branch."""
    weight: Positive = 1.0
    """A token's advantage gains this times the teacher's logprob less the sampler's."""

    @property
    def is_set(self) -> bool:
        return bool(self.name or self.url)

    @model_validator(mode="before")
    @classmethod
    def _name_may_be_the_url(cls, given: Any) -> Any:
        if isinstance(given, dict) and "://" in str(given.get("name")):
            return given | {"name": None, "url": given.get("url") or given["name"]}
        return given

    def _conflicts(self) -> dict[str, object]:
        return {
            "it needs a name or a url": not self.is_set and (self.revision or self.weight != 1),
            "revision cannot apply to a url": self.revision and self.url,
        }
