"""What SGLang's log means."""
