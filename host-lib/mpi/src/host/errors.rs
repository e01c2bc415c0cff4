//! From our errors and panics to MPI's error codes and handlers.

use super::{ABI, Code, SUCCESS, Word, out};
use dpucoll::Error;
use dpucoll_common::variables::complain;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

/// Open MPI's limit, which is the lower.
const MAX_TEXT_BYTES: usize = 255;

#[inline(always)]
pub fn contain(call: impl FnOnce() -> Code) -> Code {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| host!("Abort", ABI.world, 70))
}

/// A code in a class of our own, whose `MPI_Error_string` is the latest error's text.
pub fn code_of(error: &Error) -> Code {
    static CODE: LazyLock<Option<Code>> = LazyLock::new(|| {
        let (mut class, mut code): (Code, Code) = (0, 0);
        host!("Add_error_class", out(&mut class));
        (host!("Add_error_code", class, out(&mut code)) == SUCCESS).then_some(code)
    });
    let Some(code) = *CODE else { return ABI.other_error };
    let mut text = format!("dpucoll: {error}");
    text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES - 1));
    text.push('\0');
    host!("Add_error_string", code, text.as_ptr().expose_provenance());
    code
}

/// Calls the communicator's error handler, and returns the code if that returns.
pub fn raise(communicator: Word, error: &Error) -> Code {
    // Open MPI 4 often loses its fatal handler's message as it ends the job.
    complain(format_args!("dpucoll: {error}"));
    let code = code_of(error);
    host!("Comm_call_errhandler", communicator, code);
    code
}
