"""One mesh on several processes: joining them, keeping them in step, and ending them together."""

from jaxinfer.hosts.group import Group
from jaxinfer.hosts.membership import Membership

__all__ = ["Group", "Membership"]
