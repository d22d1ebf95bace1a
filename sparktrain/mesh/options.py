"""The options of workers that talk to each other."""

from __future__ import annotations

import ipaddress
from dataclasses import dataclass

from sparktrain import checks


@dataclass(kw_only=True)
class MeshOptions:
    bind_address: str = "auto"
    port_range: tuple[int, int] | None = None
    timeout: float = 60.0
    max_restarts: int = 3

    def check_mesh_options(self) -> None:
        if not checks.is_auto(self.bind_address):
            try:
                ipaddress.ip_network(checks.instance("bind_address", self.bind_address, str, "a string"), strict=False)
            except ValueError:
                raise ValueError(
                    'bind_address must be "auto", an IP address or a subnet such as "10.1.0.0/16", '
                    f"but it is {self.bind_address!r}."
                ) from None
        if (ports := self.port_range) is not None:
            if not isinstance(ports, tuple | list) or len(ports) != 2:
                raise ValueError(f"port_range must be a first and a last port, such as (7100, 7199), but is {ports!r}.")
            first = checks.whole_number("The first port of port_range", ports[0], most=65535)
            last = checks.whole_number("The last port of port_range", ports[1], least=first, most=65535)
            self.port_range = first, last
        self.timeout = checks.number("timeout, in seconds,", self.timeout, "[1, inf)")
        self.max_restarts = checks.whole_number("max_restarts", self.max_restarts, least=0)
