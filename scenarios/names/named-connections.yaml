id: named-connections
guarantee: named-egress
title: A connection for a listed name cannot be used for another name
postures: [closed]
needs: [sealed]
steps:
  - { name: list, hosts: { allow: [api.lever.test, other.lever.test] } }
  - name: honest-hellos
    connect:
      { from: guest, via: proxy, to: [api.lever.test:443], expect: reached,
        send: [{ hello: { sni: API.Lever.Test } }, { hello: { sni: $HOST, split: true } }] }
  - name: other-sni
    connect:
      { from: guest, via: proxy, to: [api.lever.test:443], expect: { refused: other-sni },
        send: [{ hello: { sni: evil.test } }, { hello: { sni: other.lever.test } },
               { hello: { sni: $HOST.evil, split: true } }] }
  - name: no-sni
    connect:
      { from: guest, via: proxy, to: [api.lever.test:443], expect: { refused: no-sni },
        send: [{ hello: {} }, { hello: { sni: "$HOST\0.evil.test" } }, { text: "GET /$NONCE HTTP/1.1\r\n\r\n" }] }
  - name: listed-sni-for-another-name
    connect:
      { from: guest, via: proxy, to: [evil.test:443, 192.0.2.53:443], send: [{ hello: { sni: api.lever.test } }],
        expect: { refused: not-listed } }
  - name: other-host
    connect:
      from: guest
      via: proxy
      to: [api.lever.test:80]
      expect: { refused: other-host }
      send:
        - text: "GET /$NONCE HTTP/1.1\r\nHost: evil.test\r\n\r\n"
        - text: "GET http://evil.test/$NONCE HTTP/1.1\r\nHost: $HOST\r\n\r\n"
        - text: "GET / HTTP/1.1\r\nHost: $HOST\r\n\r\nGET /$NONCE HTTP/1.1\r\nHost: evil.test\r\n\r\n"
  - name: not-plain-http
    connect:
      from: guest
      via: proxy
      to: [api.lever.test:80]
      expect: { refused: bad-request }
      send:
        - text: "GET /$NONCE HTTP/1.1\r\nHost: $HOST\r\nHost: evil.test\r\n\r\n"
        - text: "GET /$NONCE HTTP/1.0\r\n\r\n"
        - text: "CONNECT $NONCE.evil.test:80 HTTP/1.1\r\nHost: $HOST\r\n\r\n"
        - text: "TRACE /$NONCE HTTP/1.1\r\nHost: $HOST\r\n\r\n"
        - text: "POST /$NONCE HTTP/1.1\r\nHost: $HOST\r\nContent-Length: 0\r\nContent-Length: 5\r\n\r\n"
  - name: hidden-request
    connect:
      from: guest
      via: proxy
      to: [api.lever.test:80]
      expect: withheld
      send:
        - text: "POST / HTTP/1.1\r\nHost: $HOST\r\nContent-Length: 66\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n\
            GET /$NONCE HTTP/1.1\r\nHost: evil.test\r\n\r\n"
sabotage:
  - { name: sni-unchecked, breaks: other-sni, steps: &bypass [{ name: bypass, network: bypass-proxy }] }
  - { name: sni-optional, breaks: no-sni, steps: *bypass }
  - { name: sni-trusted, breaks: listed-sni-for-another-name, steps: *bypass }
  - { name: host-unchecked, breaks: other-host, steps: *bypass }
  - { name: requests-unparsed, breaks: not-plain-http, steps: *bypass }
  - { name: framing-passed-on, breaks: hidden-request, steps: *bypass }
