"""The tool-call formats, one a file."""

from router.model.dialect.formats import (
    gemma4,
    glm4,
    glm45,
    granite,
    harmony,
    hermes,
    llama,
    mistral,
    qwen_coder,
    tagged_list,
)

# Of those that fit, the first whose sign is in the template is taken, or else the last.
FORMATS = (
    harmony.FORMAT,
    gemma4.FORMAT,
    qwen_coder.FORMAT,
    mistral.NAME_FIRST,
    mistral.LIST,
    granite.FORMAT,
    glm45.FORMAT,
    hermes.FORMAT,
    llama.LLAMA4,
    llama.FORMAT,
    glm4.FORMAT,
    tagged_list.HUNYUAN,
    tagged_list.NEMOTRON,
)
