//! The exchange through an MPICH that the program has started.
#![allow(unsafe_code)]

use dpucoll_common::limits::MAX_ADDRESS_BYTES;
use std::ffi::{CStr, c_void};

/// Each library's `MPI_COMM_WORLD` and `MPI_BYTE`.
const LIBRARIES: [(&CStr, usize, usize); 4] = [
    (c"libmpi.so.12", 0x4400_0000, 0x4c00_010d),
    (c"libmpich.so.12", 0x4400_0000, 0x4c00_010d),
    (c"libmpi_cray.so.12", 0x4400_0000, 0x4c00_010d),
    (c"libmpi_abi.so.1", 0x101, 0x247),
];

pub struct Running {
    library: *mut c_void,
    world: usize,
    byte: usize,
}

impl Running {
    pub fn find() -> Option<Self> {
        LIBRARIES.into_iter().find_map(|(name, world, byte)| {
            // SAFETY: this loads nothing.
            let library =
                unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
            let (mpi, mut has_started) =
                ((!library.is_null()).then_some(Self { library, world, byte })?, 0i32);
            mpi.call(
                c"PMPI_Initialized",
                [(&raw mut has_started).expose_provenance(), 0, 0, 0, 0],
            )?;
            (has_started != 0).then_some(mpi)
        })
    }

    fn call(&self, name: &CStr, [a, b, c, d, e]: [usize; 5]) -> Option<()> {
        type Function = Option<unsafe extern "C" fn(usize, usize, usize, usize, usize) -> i32>;
        // SAFETY: each caller passes the arguments that mpi.h gives, and C ignores those beyond them.
        unsafe {
            let function = std::mem::transmute::<*mut c_void, Function>(libc::dlsym(
                self.library,
                name.as_ptr(),
            ));
            (function?(a, b, c, d, e) == 0).then_some(())
        }
    }

    pub fn exchange(&self, own: &str) -> Option<(String, u32)> {
        let (mut text, mut size, mut has_ended) = (own.as_bytes().to_vec(), 0u32, 0i32);
        self.call(c"PMPI_Finalized", [(&raw mut has_ended).expose_provenance(), 0, 0, 0, 0])?;
        if has_ended != 0 {
            return None;
        }
        text.resize(33 + MAX_ADDRESS_BYTES, b' ');
        self.call(
            c"PMPI_Bcast",
            [text.as_mut_ptr().expose_provenance(), text.len(), self.byte, 0, self.world],
        )?;
        self.call(c"PMPI_Comm_size", [self.world, (&raw mut size).expose_provenance(), 0, 0, 0])?;
        Some((String::from_utf8_lossy(&text).into(), size))
    }
}
