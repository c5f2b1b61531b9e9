"""The example behind `fuseline demo`: suspicious lung nodules told from harmless ones by their shape."""
