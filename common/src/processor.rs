//! This machine's processor and its caches, by which sizes and ways of copying are chosen.

use std::sync::LazyLock;

/// For a machine that does not say.
const USUAL: Caches = Caches { own_bytes: 512 << 10, shared_bytes: 16 << 20 };

#[derive(Clone, Copy)]
pub struct Caches {
    /// A core's second level.
    pub own_bytes: usize,
    /// The last level.
    pub shared_bytes: usize,
}

/// The number that one of a core's files starts with, and the rest of its text.
fn read(core: usize, file: &str) -> Option<(usize, String)> {
    let text = std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{core}/{file}")).ok()?;
    let (digits, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit())?);
    Some((digits.parse().ok()?, rest.trim().into()))
}

pub fn caches() -> Caches {
    static CACHES: LazyLock<Caches> = LazyLock::new(|| {
        let bytes = |level: u32| {
            let (size, unit) = read(0, &format!("cache/index{level}/size"))?;
            (unit == "K" && size > 0).then_some(size << 10)
        };
        Caches {
            own_bytes: bytes(2).unwrap_or(USUAL.own_bytes),
            shared_bytes: bytes(3).unwrap_or(USUAL.shared_bytes),
        }
    });
    *CACHES
}

/// Of the whole machine, whichever this process may use.
#[allow(unsafe_code)]
pub fn cores_online() -> usize {
    // SAFETY: this only asks for a number.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN).max(1) as usize }
}

#[inline]
pub fn is_amd() -> bool {
    static IS_AMD: LazyLock<bool> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
        #[cfg(not(target_arch = "x86_64"))]
        false
    });
    *IS_AMD
}

/// Where a thread runs. Threads with equal values share their last cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Locality {
    pub socket: u32,
    /// The first core that shares it.
    pub cache: u32,
}

impl Locality {
    pub fn of_this_thread() -> Self {
        let core = rustix::thread::sched_getcpu();
        let number = |file| read(core, file).map_or(0, |(number, _)| number as u32);
        Self {
            socket: number("topology/physical_package_id"),
            cache: number("cache/index3/shared_cpu_list"),
        }
    }
}
