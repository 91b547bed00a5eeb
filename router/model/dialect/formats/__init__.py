"""The tool-call formats, one a file."""

from router.model.dialect.formats import granite, hermes, llama, mistral, qwen_coder

# Of those that fit, the first whose sign is in the template is taken, or else the last.
FORMATS = (
    qwen_coder.FORMAT,
    mistral.NAME_FIRST,
    mistral.LIST,
    granite.FORMAT,
    hermes.FORMAT,
    llama.FORMAT,
)
