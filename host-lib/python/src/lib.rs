//! `dpucoll._core`. It deals in addresses; the package's Python turns arrays and tensors into those.
#![deny(clippy::unwrap_used, clippy::expect_used)]

mod interrupts;
mod request;
mod session;
mod team;

use pyo3::prelude::*;

pyo3::import_exception!(dpucoll._error, Error);

fn raise(error: dpucoll::Error) -> PyErr {
    Error::new_err((format!("dpucoll: {error}"), <&str>::from(error.kind()), error.rank()))
}

#[pymodule(name = "_core")]
mod core {
    #[pymodule_export]
    use super::{
        interrupts::count_interrupts,
        request::Request,
        session::{Memory, Session},
        team::{CudaStream, Team},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
