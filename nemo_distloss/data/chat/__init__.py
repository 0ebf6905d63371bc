"""From a record's messages to tokens. Each scored turn is what the model must write after its prompt at inference."""
