//! Unary gRPC calls on hyper, for the service and for the command that calls it.

use std::convert::Infallible;
use std::future::ready;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use prost::Message;
use tonic::Status;

pub const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");

pub fn frame(message: &impl Message) -> Bytes {
    [&[0][..], &(message.encoded_len() as u32).to_be_bytes(), &message.encode_to_vec()].concat().into()
}

pub fn unframe<T: Message + Default>(body: &[u8]) -> Result<T, Status> {
    match body.split_first_chunk::<5>() {
        Some((&[0, ref length @ ..], message)) if u32::from_be_bytes(*length) as usize == message.len() => {
            T::decode(message).map_err(|error| Status::invalid_argument(error.to_string()))
        }
        Some((&[1, _, _, _, _], _)) => Err(Status::unimplemented("compressed messages are not taken")),
        _ => Err(Status::invalid_argument("the body is not one gRPC message")),
    }
}

pub fn reply(result: Result<Bytes, Status>) -> Response<BoxBody<Bytes, Infallible>> {
    let (message, status) = result.map_or_else(|status| (Bytes::new(), status), |message| (message, Status::ok("")));
    let mut trailers = HeaderMap::new();
    // It fails only for details that are not text, and we give none.
    _ = status.add_header(&mut trailers);
    let mut response = Response::new(Full::new(message).with_trailers(ready(Some(Ok(trailers)))).boxed());
    response.headers_mut().insert(CONTENT_TYPE, GRPC);
    response
}
