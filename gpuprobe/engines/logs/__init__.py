"""The terms in which an engine's folder says what its log means. readers/logs applies them."""
