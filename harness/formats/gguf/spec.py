"""GGUF files, which llama.cpp runs."""

from harness.protocol.format import Format
from harness.protocol.requirements import Requirement, SourceBuild

_BINDINGS_NEED = ("diskcache", "jinja2", "typing-extensions")
_CONVERTER_NEEDS = ("sentencepiece", "protobuf", "requests")
_BUILD_NEEDS = ("pip", "cmake", "ninja")


def llama_cpp(*options: str) -> tuple[Requirement, ...]:
    """List the environment of llama.cpp, as compiled with these further options for CMake."""
    function = "harness.runtimes.llamacpp.compile:compile_library"
    library = SourceBuild(function, "llama-cpp-python==0.3.38", options)
    return library, *_BINDINGS_NEED, *_CONVERTER_NEEDS, *_BUILD_NEEDS


FORMAT = Format(
    title="GGUF",
    key="gguf",
    suffix=".gguf",
    references=[],  # its `reference` has them
    describe="harness.formats.gguf.describe:describe",
    describe_packages=llama_cpp(),
    only_generates=True,
)
