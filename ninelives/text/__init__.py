"""Text in and out: tokenizing, chat templates, detokenizing, stop strings, splitting and grammars."""
