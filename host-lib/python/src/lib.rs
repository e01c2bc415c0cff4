//! `dpucoll._core`. It deals in addresses; the package's Python turns arrays and tensors into those.
#![deny(clippy::unwrap_used, clippy::expect_used)]

mod blocking;
mod errors;
mod interrupts;
mod request;
mod session;
mod team;

use pyo3::prelude::*;

#[pymodule(name = "_core")]
mod core {
    #[pymodule_export]
    use super::{
        blocking::{Blocking, Transfer},
        interrupts::count_interrupts,
        request::Request,
        session::{Memory, Session},
        team::{CudaStream, Team},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
