"""From a Trace to steps, verdicts and a report. docs/definitions.md has the rules it follows."""
