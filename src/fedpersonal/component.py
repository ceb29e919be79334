"""Settings that name their own class, as those of a method or an aggregator do."""

from typing import Any, ClassVar, Self

from pydantic import model_validator

from fedpersonal.errors import BadInputError
from fedpersonal.registry import Registry
from fedpersonal.settings import Settings, named_keys


class Component(Settings):
    """The fields are its settings. They are all that travels, so a node rebuilds it from them."""

    registry: ClassVar[Registry]

    name: str = ""
    """A built-in name, an entry point's, or `package.module:Class`."""

    @model_validator(mode="before")
    @classmethod
    def _name_by_class(cls, given: Any) -> Any:
        if isinstance(given, dict) and "name" not in given:
            return {"name": cls.registry.name_of(cls)} | given
        return given

    @classmethod
    def resolve(cls, given: Any, where: str = "") -> Self:
        """From an instance, a name, or a mapping with a `name` and settings."""
        if isinstance(given, cls):
            return given
        where = where or cls.registry.kind
        keys = named_keys(given, cls.registry.built_in, where)
        kind = cls.registry.load(keys["name"], where)
        if not (isinstance(kind, type) and issubclass(kind, cls)):
            raise BadInputError(f"{where}: `{keys['name']}` is not a subclass of {cls.__name__}")
        return kind.parse(keys, f"{where}.{keys.get('label') or keys['name']}")
