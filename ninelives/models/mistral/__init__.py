"""Mistral and Ministral, also as the language model of Mistral 3."""
