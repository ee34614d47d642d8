"""Keeps secrets out of what is stored or shown. docs/run-folder.md has the rules.

The engines' workers load this package by its path, so it has relative imports and the standard
library alone. Masking what has been masked changes nothing.
"""

from .commands import mask_command
from .finding import find_secrets, secrets_in_settings, secrets_in_text
from .names import is_credential
from .settings import mask_setting, mask_settings
from .text import MASK, mask_secrets, mask_text

__all__ = [
    "MASK",
    "find_secrets",
    "is_credential",
    "mask_command",
    "mask_secrets",
    "mask_setting",
    "mask_settings",
    "mask_text",
    "secrets_in_settings",
    "secrets_in_text",
]
