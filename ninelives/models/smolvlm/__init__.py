"""SmolVLM and Idefics3: a Llama that reads tiles of a picture through a SigLIP tower."""
