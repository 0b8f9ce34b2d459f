"""SmolLM3: a Llama in which some layers use no rotary embedding."""
