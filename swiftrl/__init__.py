"""Post-train language and vision-language models."""
