"""The demo: a small dilated network that ships in the package, run on the MNI152 template."""
