//! A machine's ports as the kernel lists them, which takes no device to be opened.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
pub enum GidKind {
    InfiniBand,
    #[strum(to_string = "RoCE v1")]
    RoceV1,
    #[strum(to_string = "RoCE v2")]
    RoceV2,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    pub kind: GidKind,
}

#[derive(Clone, Debug)]
pub struct Port {
    pub device: String,
    pub number: u8,
    pub is_active: bool,
    /// As the kernel words it.
    pub rate: String,
    /// It is on the NUMA node that this thread runs on.
    pub is_near: bool,
    pub gids: Vec<Gid>,
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, {})", self.index, self.address.to_canonical(), self.kind)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", self.device, self.number)
    }
}

impl Gid {
    /// A GID has no netmask, so for IPv4 this assumes 24 bits.
    pub fn shares_subnet(&self, other: &Self) -> bool {
        let is_routable = self.kind == GidKind::InfiniBand || !self.address.is_unicast_link_local();
        let bytes = if matches!(self.address.to_canonical(), IpAddr::V4(_)) { 15 } else { 8 };
        self.kind == other.kind
            && is_routable
            && self.address.octets()[..bytes] == other.address.octets()[..bytes]
    }
}

/// Every port of every InfiniBand or RoCE device, in order of name.
pub fn survey() -> Vec<Port> {
    survey_under(Path::new("/sys"), rustix::thread::sched_getcpu())
}

pub(super) fn survey_under(system: &Path, cpu: usize) -> Vec<Port> {
    let devices = named::<String>(system.join("class/infiniband")).into_iter();
    let adapters = devices.filter(|(_, folder)| text(folder.join("node_type")).ends_with("CA"));
    let ports_of = |(device, folder): (String, PathBuf)| {
        let node = text(folder.join("device/numa_node"));
        let is_near = system.join(format!("devices/system/node/node{node}/cpu{cpu}")).exists();
        named(folder.join("ports")).into_iter().map(move |(number, port)| Port {
            device: device.clone(),
            number,
            is_active: text(port.join("state")).ends_with("ACTIVE"),
            rate: text(port.join("rate")),
            is_near,
            gids: gids(&port),
        })
    };
    adapters.flat_map(ports_of).collect()
}

fn gids(port: &Path) -> Vec<Gid> {
    let is_infiniband = text(port.join("link_layer")) == "InfiniBand";
    let gid = |(index, file): (u8, PathBuf)| {
        // An entry that is not in use has no interface id.
        let address = text(file).parse().ok().filter(|gid: &Ipv6Addr| gid.to_bits() as u64 != 0)?;
        let kind = match text(port.join(format!("gid_attrs/types/{index}"))).as_str() {
            _ if is_infiniband => GidKind::InfiniBand,
            "RoCE v2" => GidKind::RoceV2,
            _ => GidKind::RoceV1,
        };
        Some(Gid { index, address, kind })
    };
    named(port.join("gids")).into_iter().filter_map(gid).collect()
}

/// A device can go at any moment, and its files then count as empty.
fn text(file: PathBuf) -> String {
    std::fs::read_to_string(file).unwrap_or_default().trim().into()
}

/// A folder's entries whose names are a `T`, in order.
fn named<T: std::str::FromStr + Ord>(folder: PathBuf) -> Vec<(T, PathBuf)> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut all: Vec<_> = entries
        .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
        .collect();
    all.sort();
    all
}
