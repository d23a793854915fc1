"""Take the passwords and tokens out of URLs, before they reach a file, a message or MLflow."""

import re

_SECRETS = (
    (r"(://[^\s/:\[]*):(?:(?!\d+/)\S*|[^\s/]*)@", r"\1@"),
    (r"(https?://)[^\s/]*@", r"\1"),  # Over HTTP a token may stand in the user's place.
    (r"(?<=[?&;])[\w.-]*(?:password|pwd|secret|token|key|credential|sig|signature)=[^\s&;'\"]*[&;]?", ""),
    (r"(://\S*)[?&](?=[\s'\"]|$)", r"\1"),
)


def redact(text: str) -> str:
    for pattern, replacement in _SECRETS:
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    return text
