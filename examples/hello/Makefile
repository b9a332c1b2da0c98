hello: hello.c

.PHONY: test
test: hello
	./hello | grep "^Hello from"
