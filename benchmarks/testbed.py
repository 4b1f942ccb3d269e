"""A private network and small disks. Nothing here touches the machine's own, or can reach it."""

import json
import os
import subprocess
import sys

SERVER = ("10.77.0.1", 443)
_INSIDE = "ONCOFED_TESTBED"
_FIREWALL = f"""
table inet site {{
    counter coordinator {{}}
    counter elsewhere {{}}
    counter cut {{}}
    chain fault {{}}
    chain input {{ type filter hook input priority 0; jump fault; }}
    chain output {{
        type filter hook output priority 0; jump fault;
        ip daddr {SERVER[0]} tcp dport {SERVER[1]} counter name coordinator accept;
        ip saddr {SERVER[0]} tcp flags rst accept;
        counter name elsewhere drop;
    }}
}}"""


def enter():
    """Runs this program again, in network and mount namespaces of its own."""
    if _INSIDE not in os.environ:
        os.environ[_INSIDE] = "1"
        as_root = ["--map-root-user"] * bool(os.geteuid())
        os.execvp("unshare", ["unshare", *as_root, "--net", "--mount", sys.executable, *sys.argv])
    _run("mount -t tmpfs none /run")
    _run("ip link set lo up")
    _run("ip link add wan type bridge")
    _run(f"ip address add {SERVER[0]}/24 dev wan")
    _run("ip link set wan up")


def _run(command, text=None):
    words = command.split()
    return subprocess.run(words, input=text, text=True, check=True, stdout=subprocess.PIPE).stdout


class Host:
    """A hospital's machine, which counts what it tries to send to anyone but the coordinator."""

    def __init__(self, name, number):
        self.prefix = f"ip netns exec {name}"
        _run(f"ip netns add {name}")
        _run(f"ip link add {name} master wan up type veth peer name eth0 netns {name}")
        for command in (
            "link set eth0 addrgenmode none",
            f"address add 10.77.0.{number + 1}/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
            f"route add default via {SERVER[0]}",
        ):
            _run(f"ip -n {name} {command}")
        self._nft(_FIREWALL)

    def partition(self):
        self._nft("add rule inet site fault drop")

    def cut_after(self, count):
        """Resets the connection that carries the next `count` bytes."""
        rule = f"ip daddr {SERVER[0]} tcp dport {SERVER[1]} quota over {count} bytes"
        self._nft(f"add rule inet site fault {rule} counter name cut reject with tcp reset")

    def heal(self):
        self._nft("flush chain inet site fault")

    def packets(self):
        listed = json.loads(_run(f"{self.prefix} nft --json list counters"))["nftables"]
        return {c["name"]: c["packets"] for entry in listed if (c := entry.get("counter"))}

    def _nft(self, rules):
        _run(f"{self.prefix} nft -f -", rules)


class Disk:
    def __init__(self, folder):
        self.folder, self.filler = folder, folder / "filler"
        folder.mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m", "none", folder], check=True)

    def fill(self, leaving):
        space = os.statvfs(self.folder)
        with self.filler.open("wb") as file:
            size = space.f_bavail * space.f_frsize - leaving
            while size > 0:  # its owner is writing too
                try:
                    return os.posix_fallocate(file.fileno(), 0, size)
                except OSError:
                    size -= space.f_frsize
        return None

    def free(self):
        self.filler.unlink(missing_ok=True)

    def remove(self):
        subprocess.run(["umount", "--lazy", self.folder], check=True)
