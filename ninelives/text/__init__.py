"""Text in and out: tokenizing, chat templates, detokenizing, stop strings, parsers and grammars."""
