"""The models, recipes and judges that the service offers."""
