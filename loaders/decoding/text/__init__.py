"""Between text and tokens: prompts, and the text, reasoning and tool calls of a reply."""
