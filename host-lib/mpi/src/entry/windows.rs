//! A network card may hold the pages of a window, so the heap layer must leave them where they are.

use crate::host::{Code, Word};

fn expose(start: Word, bytes: Word, host: impl FnOnce() -> Code) -> Code {
    dpucoll_common::heap::find().inspect(|heap| (heap.fix)(start, bytes));
    host()
}

wrap!("Win_create", (start, bytes, unit, info, communicator, made), |host| expose(
    start, bytes, host
));
wrap!("Win_create_c", (start, bytes, unit, info, communicator, made), |host| {
    // mpi4py takes this name to mean that MPI has the function.
    let is_missing = crate::host::library::function("Win_create_c").is_none();
    let with_int = || host!("Win_create", start, bytes, unit, info, communicator, made);
    expose(start, bytes, || if is_missing { with_int() } else { host() })
});
wrap!("Win_attach", (window, start, bytes), |host| expose(start, bytes, host));
