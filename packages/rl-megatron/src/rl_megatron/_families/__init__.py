"""What a Hugging Face folder holds, in our terms. Each family of models is one file."""
