"""The plug-in for SGLang."""
