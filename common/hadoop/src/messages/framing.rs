//! What wraps a call, and what proves who makes it.

messages! {
    RequestHeader {
        1 kind: i32 [int32, required],
        3 call_id: i32 [sint32, required],
        4 client_id: Vec<u8> [bytes = "vec", required],
        5 retry_count: i32 [sint32, required, default = "-1"],
    }
    MethodHeader {
        1 method: String [string, required],
        2 protocol: String [string, required],
    }
    ResponseHeader {
        1 call_id: u32 [uint32, required],
        2 status: i32 [int32, required],
        3 version: u32 [uint32, required],
        4 class: Option<String> [string, optional],
        5 message: Option<String> [string, optional],
        6 error_code: Option<i32> [int32, optional],
        7 client_id: Vec<u8> [bytes = "vec", required],
        8 retry_count: i32 [sint32, required, default = "-1"],
    }
    Sasl {
        2 state: i32 [int32, required],
        3 token: Option<Vec<u8>> [bytes = "vec", optional],
        4 auths: Vec<SaslAuth> [message, repeated],
    }
    SaslAuth {
        1 method: String [string, required],
        2 mechanism: String [string, required],
        3 protocol: String [string, required],
        4 server_id: String [string, required],
        5 challenge: Option<Vec<u8>> [bytes = "vec", optional],
    }
    ConnectionContext {
        2 user: UserInformation [message, required],
        3 protocol: String [string, required],
    }
    UserInformation {
        1 name: String [string, required],
    }
    Token {
        1 identifier: Vec<u8> [bytes = "vec", required],
        2 password: Vec<u8> [bytes = "vec", required],
        3 kind: String [string, required],
        4 service: String [string, required],
    }
    Credential {
        1 alias: String [string, required],
        2 token: Option<Token> [message, optional],
        3 secret: Option<Vec<u8>> [bytes = "vec", optional],
    }
    Credentials {
        1 tokens: Vec<Credential> [message, repeated],
        2 secrets: Vec<Credential> [message, repeated],
    }
}

impl ResponseHeader {
    pub const SUCCESS: i32 = 0;
    pub const ERROR: i32 = 1;
    pub const FATAL: i32 = 2;
}

impl Sasl {
    pub const SUCCESS: i32 = 0;
    pub const NEGOTIATE: i32 = 1;
    pub const INITIATE: i32 = 2;
    pub const CHALLENGE: i32 = 3;
    pub const RESPONSE: i32 = 4;
    pub const WRAP: i32 = 5;
}
