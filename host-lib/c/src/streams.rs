//! Collectives on a device's memory.

use crate::args::{Args, on_device};
use crate::given;
use crate::status::{Out, Status, free, make};
use dpucoll::device::Stream;
use dpucoll::{Request, Team};
use std::ffi::c_void;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dpucoll_stream_opencl(
    queue: *mut c_void,
    stream: Out<'_, Stream>,
) -> Status {
    // SAFETY: the caller vouches for a queue that is not null.
    make(stream, || unsafe {
        Stream::opencl(given(Some(queue).filter(|queue| !queue.is_null()), "queue")?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dpucoll_stream_cuda(
    cuda_stream: *mut c_void,
    stream: Out<'_, Stream>,
) -> Status {
    // SAFETY: the caller vouches for the stream.
    make(stream, || unsafe { Stream::cuda(cuda_stream) })
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_stream_free(stream: Option<Box<Stream>>) {
    free(stream);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dpucoll_enqueue(
    stream: Option<&mut Stream>,
    team: Option<&Team>,
    args: *const Args,
    request: Out<'_, Request<()>>,
) -> Status {
    // SAFETY: the caller vouches for the arguments and the buffers.
    make(request, || unsafe {
        let team = given(team, "team")?;
        let (collective, dtype, memory) = on_device(team, args)?;
        given(stream, "stream")?.enqueue(team, collective, dtype, memory)
    })
}
