"""Modules, cells, recurrent layers and ready models."""
