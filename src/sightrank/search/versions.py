"""The versions of the components that a document depends on. If one changes, its file is read again."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sightrank.documents import tesseract, text_extraction
from sightrank.storage.index import Index
from sightrank.storage.schema import ROLES

_INDEXER_VERSION = 1  # increment it when a file would give different units or terms


class ComponentVersions:
    """The current versions, for the embedding spaces of `index`."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def get_version(self, component: str) -> list[Any]:
        """Return the current version of `component`, as the index stores it.

        Args:
            component: "version" for the parsers and OCR, "languages" for Tesseract's installed languages, or an
                encoder's role. A role's version is a list of its embedding space, which is empty if it is disabled.
        """
        if component == "version":
            return [_INDEXER_VERSION, text_extraction.EXTRACTION_VERSION]
        if component == "languages":
            return list(tesseract.list_languages())
        space = self._index.get_space(component)
        return [] if space is None else [space]

    def build_versions(self, encoder_roles: Collection[str], omissions: Sequence[str]) -> dict[str, Any]:
        """Return the version of each component of a document that has `encoder_roles` and `omissions`."""
        components = ["version", *sorted(encoder_roles)]
        if text_extraction.UNKNOWN_SCRIPT_MESSAGE in omissions:  # another OCR language may be able to read the script
            components.append("languages")
        return {component: self.get_version(component) for component in components}

    def is_current(self, component_versions: Mapping[str, Any]) -> bool:
        """Return whether a document with `component_versions` need not be read again."""
        for component, stored_version in component_versions.items():
            current_version = self.get_version(component)
            if component in ROLES:  # a document may have embeddings in several spaces
                is_current = set(current_version) <= set(stored_version)
            else:
                is_current = current_version == stored_version
            if not is_current:
                return False
        return True
