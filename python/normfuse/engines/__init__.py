"""The plug-ins for serving engines. They run everything through the public API."""
