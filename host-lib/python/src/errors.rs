//! From our errors to Python's.

use dpucoll_common::error;
use pyo3::prelude::*;

pyo3::import_exception!(dpucoll._error, Error);

pub fn raise(error: dpucoll::Error) -> PyErr {
    Error::new_err((format!("dpucoll: {error}"), <&str>::from(error.kind()), error.rank()))
}

pub fn named<T: std::str::FromStr>(what: &str, name: &str) -> PyResult<T> {
    name.parse().map_err(|_| raise(error!(InvalidArgument, "there is no {what} {name:?}")))
}
